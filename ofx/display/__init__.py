"""How arrays, meshes, layouts and reports look in a notebook: plain HTML, with no script and nothing to fetch."""
