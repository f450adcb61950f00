//! Tells registration caches when memory has changed.
