"""Other libraries, fed with voxtool's rulebooks."""
