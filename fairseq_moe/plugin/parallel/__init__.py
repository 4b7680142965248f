"""What fairseq must do differently when `moe_transformer` trains on several ranks."""
