"""What a training loop uses: single frames of any source, batches of them, and statistics of a dataset."""
