"""Reading and changing `torch.fx` graphs: what the operators' passes and the back end share."""
