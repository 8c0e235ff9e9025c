"""Model families and the forward pass, with loading, the fused layers and adapters beneath."""
