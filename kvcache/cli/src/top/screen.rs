//! The terminal's alternate screen. The usual screen is restored however `top` ends.

use std::io;

use crossterm::cursor::{Hide, MoveTo, MoveToNextLine, Show};
use crossterm::style::Print;
use crossterm::terminal::{
    Clear, ClearType, DisableLineWrap, EnableLineWrap, EnterAlternateScreen, LeaveAlternateScreen,
};
use crossterm::{execute, queue};

#[derive(Default)]
pub struct Screen {
    is_entered: bool,
}

impl Screen {
    pub fn show(&mut self, frame: &str) -> io::Result<()> {
        let mut terminal = io::BufWriter::new(io::stdout().lock());
        if !std::mem::replace(&mut self.is_entered, true) {
            queue!(terminal, EnterAlternateScreen, Hide, DisableLineWrap)?;
        }
        queue!(terminal, MoveTo(0, 0))?;
        for line in frame.lines() {
            // A newline would scroll the top of the frame out of a short window.
            queue!(terminal, Clear(ClearType::CurrentLine), Print(line), MoveToNextLine(1))?;
        }
        execute!(terminal, Clear(ClearType::FromCursorDown))
    }

    pub fn leave(&mut self) {
        if std::mem::take(&mut self.is_entered) {
            // This fails only if the terminal is gone.
            let _ = execute!(io::stdout(), EnableLineWrap, Show, LeaveAlternateScreen);
        }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.leave();
    }
}
