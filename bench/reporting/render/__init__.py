"""Tables as Markdown, LaTeX and terminal text, and the style of plots."""
