//! Tests of the whole simulator. None needs root or FUSE, but they use FUSE where it works.

mod allocators;
mod command;
mod harness;
mod libraries;
mod sharing;
