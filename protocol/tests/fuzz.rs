//! Seeded random input for all that a client or a user can write: sizes, packets and the page.
#![cfg(test)]

use fastrand::Rng;
use memwarden_protocol::MIB;
use memwarden_protocol::hami::{Card, Limits};
use memwarden_protocol::message::{Reply, Request};
use memwarden_protocol::overhead::{Mark, Overhead};
use memwarden_protocol::page::{Lease, UNIT_BYTES};
use memwarden_protocol::size::{Size, SizeError};
use memwarden_protocol::uuid::Uuid;
use zerocopy::{FromBytes, IntoBytes};

fn repeat(mut check: impl FnMut(&mut Rng)) {
    let mut random = Rng::with_seed(1);
    (0..50_000).for_each(|_| check(&mut random));
}

/// Numbers of every length, and the extremes often.
fn number(random: &mut Rng) -> u64 {
    [0, u64::MAX, random.u64(..), random.u64(..) >> random.u32(..64)][random.usize(..4)]
}

/// Mostly made of pieces that mean something.
fn text(random: &mut Rng) -> Vec<u8> {
    const PIECES: [&str; 16] = [
        "0",
        "1",
        "7",
        "99999999999",
        ".",
        "0x",
        "f",
        " ",
        ",",
        "-",
        "%",
        "g",
        "Mi",
        "B",
        "t",
        "GPU-",
    ];
    let mut text: Vec<_> =
        (0..random.usize(..7)).flat_map(|_| PIECES[random.usize(..16)].bytes()).collect();
    if random.u8(..8) == 0 {
        text.insert(random.usize(..=text.len()), random.u8(..));
    }
    text
}

#[test]
fn a_well_formed_size_is_exact_or_too_large() {
    repeat(|random| {
        let (whole, thousandths, power) = (number(random), random.u64(..1000), random.usize(..5));
        let unit = ["b", "K", "mib", "Gi", " TB "][power];
        let exact = ((u128::from(whole) * 1000 + u128::from(thousandths)) << (10 * power)) / 1000;
        let text = format!("{whole}.{thousandths:03}{unit}");
        let expected = u64::try_from(exact).map(Size::Bytes).or(Err(SizeError::TooLarge));
        assert_eq!(Size::parse(text.as_bytes()), expected, "{text}");
    });
}

#[test]
fn no_text_is_a_share_beyond_the_card_or_a_tiny_limit() {
    repeat(|random| {
        let (text, card) = (text(random), number(random));
        match Size::parse_limit(&text) {
            Ok(Size::Bytes(bytes)) => assert!(bytes >= MIB, "{text:?}"),
            Ok(share) => assert!(share.of(card) <= card, "{text:?}"),
            Err(_) => {}
        }
    });
}

#[test]
fn only_a_zero_in_hamis_variable_means_no_limit() {
    repeat(|random| {
        let (value, list, mut limits) = (text(random), text(random), Limits::default());
        if limits.read(b"CUDA_DEVICE_MEMORY_LIMIT", &value).is_err() {
            return;
        }
        let card = Card { uuid: Uuid::default(), index: random.u32(..9), count: random.u32(..9) };
        let limit = limits.on(card, &list);
        let is_zero = value.contains(&b'0') && !value.iter().any(|c| b"123456789f".contains(c));
        assert!(
            limit.map_or(is_zero, |bytes| bytes >= MIB),
            "{:?}",
            value.escape_ascii().to_string()
        );
    });
}

#[test]
fn a_packet_is_read_by_its_known_prefix_or_not_at_all() {
    repeat(|random| {
        let packet: Vec<_> = (0..random.usize(..80)).map(|_| random.u8(..)).collect();
        let request = Request::read_from_prefix(&packet).ok().map(|(request, _)| request);
        let reply = Reply::read_from_prefix(&packet).ok().map(|(reply, _)| reply);
        assert_eq!(request.as_ref().map(IntoBytes::as_bytes), packet.get(..40));
        assert_eq!(reply.as_ref().map(IntoBytes::as_bytes), packet.get(..40));
    });
}

#[test]
fn from_any_state_only_a_grant_raises_a_lease() {
    let lease = <Lease>::default();
    repeat(|random| {
        let (before, bytes) = (lease.balance(), number(random) / UNIT_BYTES * UNIT_BYTES);
        let mut granted = 0;
        match random.u8(..7) {
            0 => assert_eq!(lease.spend(bytes), bytes <= before.unspent()),
            1 => _ = lease.borrow(bytes),
            2 => lease.repay(bytes),
            3 => lease.refill(bytes),
            4 => lease.forfeit(bytes),
            5 => granted = if lease.grant(bytes) { bytes } else { 0 },
            _ => {
                lease.revoke();
                assert_eq!((lease.balance().unspent(), lease.balance().spent), (0, before.spent));
            }
        }
        assert!(lease.balance().allowed <= before.allowed + granted);
    });
}

#[test]
fn whatever_a_page_says_an_estimate_wraps_nothing_and_a_quiet_one_is_exact() {
    let mut overhead = Overhead::default();
    repeat(|random| {
        let [handed, ended, held, figure, begun] = [0; 5].map(|_| number(random));
        overhead.hand_over(handed);
        let before = overhead.0;
        overhead.witness(Mark { ended, held }, figure, begun);
        assert!(overhead.0 <= before.max(figure));
        assert!(begun != ended || overhead.0 == figure.saturating_sub(held));
    });
}
