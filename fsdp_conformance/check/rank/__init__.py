"""What runs inside a rank of the script, beside the script."""
