"""Reading and writing files, with weights left on disk and saves that are all or nothing."""
