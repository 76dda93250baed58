"""Running many queries: results, folders, tables and plots."""
