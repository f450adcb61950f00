//! The preload: it misses no allocation, and its program cannot tell that it is there.

mod allocators;
mod contexts;
mod driver;
mod hami;
mod invisible;
mod load;
mod messages;
pub mod pinned;
mod pools;
mod programs;
mod safety;
mod sharing;
mod stand_in;
mod table;
mod views;
mod watch;

use crate::harness::Case;

pub fn cases() -> Vec<Case> {
    [
        allocators::cases,
        contexts::cases,
        hami::cases,
        invisible::cases,
        load::cases,
        messages::cases,
        pinned::cases,
        pools::cases,
        safety::cases,
        sharing::cases,
        table::cases,
        views::cases,
        watch::cases,
    ]
    .into_iter()
    .flat_map(|cases| cases())
    .collect()
}
