"""From what the ranks did to a verdict."""
