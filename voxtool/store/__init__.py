"""Result files: their format, reading, safe writing and verifying."""
