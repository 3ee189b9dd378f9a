"""Show results to people: in the terminal, as Markdown and as HTML. Nothing here judges them."""
