//! `kvcache top`.

mod frame;
mod screen;

use std::io::{self, IsTerminal, Write};
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use clap::Args;
use kvcache_proto::v1::StatusResponse;
use signal_hook::consts::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

use crate::flags::Socket;
use crate::status;
use frame::History;
use screen::Screen;

#[derive(Debug, Args)]
pub struct Options {
    #[command(flatten)]
    socket: Socket,
    /// The time between updates, such as 2 (seconds) or 500ms
    #[arg(long, value_name = "TIME", default_value = "1", value_parser = interval)]
    interval: Duration,
    /// Print this many updates as plain text, and exit. The first has no speeds
    #[arg(long, value_name = "FRAMES")]
    count: Option<NonZeroU64>,
    /// The same as --count 1
    #[arg(long, conflicts_with = "count")]
    once: bool,
}

enum Event {
    Status(Instant, anyhow::Result<Box<StatusResponse>>),
    Signal(i32),
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    (seconds.or_else(|| crate::parse_duration(text).ok()))
        .filter(|&time| time >= Duration::from_millis(50))
        .ok_or("give at least 50ms, such as 2, 0.5 or 1min")
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    match watch(options) {
        // It is no error if the reader, such as `head`, stops early.
        Err(error)
            if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) =>
        {
            Ok(())
        }
        result => result,
    }
}

fn watch(options: &Options) -> anyhow::Result<()> {
    let count = if options.once { Some(1) } else { options.count.map(u64::from) };
    let is_dumb = std::env::var_os("TERM").is_some_and(|term| term == "dumb");
    let redraws = count.is_none() && io::stdout().is_terminal() && !is_dumb;

    // Signals and polling each have a thread, so that a frozen daemon cannot delay Ctrl-C.
    let (sender, events) = mpsc::sync_channel(0);
    if redraws {
        let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGCONT])?;
        let sender = sender.clone();
        thread::Builder::new().spawn(move || {
            signals.forever().try_for_each(|it| sender.send(Event::Signal(it))).ok()
        })?;
    }
    let (socket, interval) = (options.socket.path(), options.interval);
    thread::Builder::new().spawn(move || poll(socket, interval, sender))?;

    let (mut history, mut screen, mut frames) = (History::default(), Screen::default(), 0);
    let mut text = String::new();
    for event in events {
        match event {
            Event::Signal(SIGTSTP) => {
                screen.leave();
                emulate_default_handler(SIGTSTP)?;
                continue;
            }
            Event::Signal(SIGCONT) => {}
            Event::Signal(_) => break,
            Event::Status(at, status) => {
                frames += 1;
                text = match status {
                    Ok(status) => history.frame(at, *status),
                    // Only the first and the last frame must succeed, so `top` outlasts a restart.
                    Err(error) if frames == 1 || Some(frames) == count => return Err(error),
                    Err(error) => format!("The daemon is not answering: {error:#}"),
                };
            }
        }
        if redraws {
            screen.show(&text)?;
        } else {
            writeln!(io::stdout(), "{text}\n")?;
        }
        if Some(frames) == count {
            break;
        }
    }
    Ok(())
}

fn poll(socket: PathBuf, interval: Duration, sender: SyncSender<Event>) {
    loop {
        let status = status::fetch(&socket).map(Box::new);
        if sender.send(Event::Status(Instant::now(), status)).is_err() {
            return;
        }
        thread::sleep(interval);
    }
}
