//! `memwarden events`: why a job was refused or stopped.

use std::fmt::Write as _;
use std::io::Write as _;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::api::{Answer, Denied, Request};
use crate::cli::EventsOptions;
use crate::journal::History;
use crate::run_dir::RunDir;
use crate::views::event::{Event, Filter};
use crate::views::text::{bytes, printable};

pub fn events(options: &EventsOptions) -> Result<()> {
    let mut filter =
        Filter { tenant: options.tenant.clone(), since: options.since, until: options.until };
    let show = |event: &Event| {
        let text = if options.json { serde_json::to_string(event)? + "\n" } else { render(event) };
        std::io::stdout().write_all(text.as_bytes())
    };
    let outcome = match super::ask::connect() {
        Ok(_) => stream(&mut filter, options.follow, show),
        // What a monitor has left can be read without it.
        Err(cause) => match RunDir::from_environment().events_link() {
            link if !link.exists() || options.follow => Err(cause),
            link => History::open(&link)
                .with_context(|| format!("cannot read the events in {}", link.display()))?
                .events()
                .filter(|event| filter.admits(event))
                .try_for_each(|event| Ok(show(&event)?)),
        },
    };
    outcome.or_else(|cause| if is_closed_output(&cause) { Ok(()) } else { Err(cause) })
}

fn is_closed_output(cause: &anyhow::Error) -> bool {
    cause.chain().count() == 1
        && cause.downcast_ref().map(std::io::Error::kind) == Some(std::io::ErrorKind::BrokenPipe)
}

/// A follower goes on where it was when the monitor comes back.
fn stream(
    filter: &mut Filter,
    follow: bool,
    show: impl Fn(&Event) -> std::io::Result<()>,
) -> Result<()> {
    let mut once = || -> Result<()> {
        let mut monitor = super::ask::connect()?;
        monitor.send(&Request::Events { filter: filter.clone(), follow })?;
        while let Answer::Event(event) = monitor.wait()? {
            show(&event)?;
            filter.since = Some(event.time + Duration::from_nanos(1));
        }
        Ok(())
    };
    loop {
        match once() {
            Err(cause) if follow && !cause.is::<Denied>() && !is_closed_output(&cause) => {
                std::thread::sleep(Duration::from_millis(200));
            }
            outcome => return outcome,
        }
    }
}

fn render(event: &Event) -> String {
    let time = event.time.to_zoned(TimeZone::system());
    let mut text = format!("{}  {}\n", time.strftime("%F %T%:z"), printable(&event.message));
    if event.omitted > 0 {
        let _ = writeln!(text, "    {} events before this one were left out", event.omitted);
    }
    for holder in &event.holders {
        let command = printable(holder.command.as_deref().unwrap_or("a process"));
        let tenant = holder.tenant.as_ref().map_or("no tenant".into(), |name| format!("{name:?}"));
        let _ = write!(
            text,
            "    {:>10}  {command} (pid {}) of {tenant}",
            bytes(holder.used_bytes),
            holder.pid
        );
        if !holder.largest_bytes.is_empty() {
            let sizes: Vec<_> = holder.largest_bytes.iter().copied().map(bytes).collect();
            let _ = write!(text, "; largest: {}", sizes.join(", "));
        }
        text.push('\n');
    }
    text
}

/// `2h` or `1 day ago`, or a date or time, which is local unless it names its offset.
pub fn parse_time(text: &str) -> Result<Timestamp, String> {
    let local = |time: jiff::civil::DateTime| time.to_zoned(TimeZone::system());
    let ago = |span: jiff::Span| jiff::Zoned::now().checked_sub(span.abs());
    let zoned = || text.parse().and_then(local).or_else(|_| text.parse().and_then(ago));
    text.parse()
        .or_else(|_| zoned().map(|time| time.timestamp()))
        .map_err(|_| "expected a time such as 2h, 2026-03-01 or \"2026-03-01 14:30\"".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_a_moment_or_how_long_ago() {
        assert_eq!(parse_time("1970-01-01T01:01:00+01:00").unwrap().as_second(), 60);
        assert!(parse_time("2026-03-01").unwrap() < parse_time("2026-03-01 14:30").unwrap());
        for text in ["2h", "2 hours ago", "120m"] {
            let then = parse_time(text).unwrap();
            assert_eq!(Timestamp::now().duration_since(then).as_hours(), 2, "{text}");
        }
        assert!(parse_time("soon").is_err());
    }
}
