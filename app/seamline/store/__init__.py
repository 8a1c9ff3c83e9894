"""Tables, migrations, blobs and retention."""
