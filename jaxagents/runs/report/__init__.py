"""Shows run folders as one HTML page. It needs no JAX.

`content.py` collects a page's data, `page.py` writes the file, and `page.js` draws it in the
browser with the other scripts.
"""
