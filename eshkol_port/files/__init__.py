"""Reading and writing files, whatever model they hold."""
