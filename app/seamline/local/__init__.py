"""Jobs without a server: `seamline.optimize`, `seamline.plan`, and their cache."""
