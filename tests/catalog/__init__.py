"""An app with every kind of field and relation, and values of every storable type."""
