"""Result folders on disk, and the rows in them."""
