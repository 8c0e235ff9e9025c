"""Training in several processes. The first leads: it alone reads the data, decides and writes."""
