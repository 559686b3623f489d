"""The chat page: its files, which the browser runs as they are, and the Markdown that it asks the server to render."""
