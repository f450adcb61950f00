//! `memwarden top`. Keys, signals and the monitor's answers each come from a thread of their own,
//! so a monitor that hangs does not hang the keyboard.

use std::io::IsTerminal;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use tokio::signal::unix::{SignalKind, signal};

use super::ask;
use crate::api::Request;
use crate::views::document::Document;
use crate::views::top::Top;

const PERIOD: Duration = Duration::from_secs(1);

enum Input {
    Reading(Box<Result<Document>>),
    Terminal(Event),
    Quit,
}

/// Each on a new connection, so that a restarted monitor is found again.
fn read() -> Result<Document> {
    ask::connect()?.document(&Request::Status)
}

pub fn top() -> Result<()> {
    ensure!(std::io::stdout().is_terminal(), "top needs a terminal; `memwarden status` does not");
    let top = Top::new(read()?);
    let (inputs, received) = mpsc::channel();
    quit_on_signals(inputs.clone())?;
    let mut terminal = ratatui::try_init().context("cannot set the terminal up")?;
    let readings = inputs.clone();
    std::thread::spawn(move || {
        std::thread::sleep(PERIOD);
        while readings.send(Input::Reading(Box::new(read()))).is_ok() {
            std::thread::sleep(PERIOD);
        }
    });
    std::thread::spawn(move || {
        while inputs.send(event::read().map_or(Input::Quit, Input::Terminal)).is_ok() {}
    });
    let outcome = show(&mut terminal, top, &received);
    let _ = ratatui::try_restore();
    outcome
}

/// Their default action would leave the terminal raw.
fn quit_on_signals(inputs: Sender<Input>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let _entered = runtime.enter();
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    std::thread::spawn(move || {
        runtime.block_on(async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        });
        let _ = inputs.send(Input::Quit);
    });
    Ok(())
}

fn show(terminal: &mut DefaultTerminal, mut top: Top, inputs: &Receiver<Input>) -> Result<()> {
    loop {
        terminal.draw(|frame| top.draw(frame))?;
        // With no input it draws all the same, since the figures' age is on the screen.
        match inputs.recv_timeout(PERIOD) {
            Ok(Input::Reading(reading)) => top.update(*reading),
            Ok(Input::Terminal(Event::Key(key))) => match key.code {
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('k') | KeyCode::Up => top.move_by(-1),
                KeyCode::Char('j') | KeyCode::Down => top.move_by(1),
                KeyCode::PageUp => top.move_by(-10),
                KeyCode::PageDown => top.move_by(10),
                KeyCode::Char('s') => top.next_order(),
                _ => {}
            },
            Ok(Input::Quit) => return Ok(()),
            Ok(Input::Terminal(_)) | Err(_) => {}
        }
    }
}
