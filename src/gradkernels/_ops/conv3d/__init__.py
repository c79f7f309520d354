"""3D convolution and its gradients."""
