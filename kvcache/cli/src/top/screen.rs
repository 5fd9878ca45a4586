//! The terminal's alternate screen, which is given back however `top` ends.

use std::io::{self, Write};

/// Also hides the cursor, and cuts long lines off.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";
const HOME: &str = "\x1b[H";
const ERASE_LINE: &str = "\x1b[2K";
const ERASE_BELOW: &str = "\x1b[J";
/// Unlike a newline it never scrolls, so a short window keeps the top of the frame.
const NEXT_LINE: &str = "\x1b[E";

#[derive(Default)]
pub struct Screen {
    is_entered: bool,
}

impl Screen {
    pub fn show(&mut self, frame: &str) -> io::Result<()> {
        let enter = if std::mem::replace(&mut self.is_entered, true) { "" } else { ENTER };
        let lines: String =
            frame.lines().map(|line| [ERASE_LINE, line, NEXT_LINE].concat()).collect();
        send(&[enter, HOME, &lines, ERASE_BELOW].concat())
    }

    pub fn leave(&mut self) {
        if std::mem::take(&mut self.is_entered) {
            // It fails only if the terminal is gone.
            let _ = send(LEAVE);
        }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.leave();
    }
}

fn send(text: &str) -> io::Result<()> {
    let mut terminal = io::stdout().lock();
    terminal.write_all(text.as_bytes()).and_then(|()| terminal.flush())
}
