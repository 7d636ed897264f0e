"""What every stage uses: files, caches, HTTP, threads and progress."""
