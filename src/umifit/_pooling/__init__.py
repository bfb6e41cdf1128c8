"""Size factors by pooling and deconvolution."""
