"""The torch modules that the layers build."""
