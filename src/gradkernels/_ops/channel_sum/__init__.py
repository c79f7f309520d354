"""The sum of each channel over samples and positions: the gradient of a convolution's bias."""
