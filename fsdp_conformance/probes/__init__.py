"""Small programs that show where `sim` and a real device differ."""
