//! The document as `memwarden top` shows it.
