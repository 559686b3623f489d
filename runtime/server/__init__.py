"""An HTTP server for one plan or several, with OpenAI's and Anthropic's APIs."""
