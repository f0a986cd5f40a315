//! Borrowing the terminal, and giving it back.

use std::{
    io::{self, BufWriter, Stdout},
    mem::ManuallyDrop,
    panic,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
};

use crossterm::{
    cursor::Show,
    event::{DisableBracketedPaste, EnableBracketedPaste},
    execute,
    style::Colored,
    terminal::{self, EnterAlternateScreen, LeaveAlternateScreen},
};
use ratatui::{Frame, Terminal, backend::CrosstermBackend, style::Color};

/// The terminal in raw mode on its alternate screen, until this is dropped or its thread panics.
pub struct Screen {
    /// Its `Drop` panics when the terminal has hung up.
    terminal: ManuallyDrop<Terminal<CrosstermBackend<BufWriter<Stdout>>>>,
    is_held: Arc<AtomicBool>,
}

impl Screen {
    pub fn enter() -> io::Result<Self> {
        let backend = CrosstermBackend::new(BufWriter::with_capacity(1 << 16, io::stdout()));
        let screen = Self {
            terminal: ManuallyDrop::new(Terminal::new(backend)?),
            is_held: Arc::new(true.into()),
        };
        // Models and tools run on other threads, where the supervisor contains their panics.
        let (ui, is_held) = (thread::current().id(), screen.is_held.clone());
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if thread::current().id() == ui {
                restore(&is_held);
            }
            match is_held.load(SeqCst) {
                true => tracing::error!("{panic}"),
                false => print(panic),
            }
        }));
        terminal::enable_raw_mode()?;
        execute!(io::stdout(), EnterAlternateScreen, EnableBracketedPaste)?;
        Ok(screen)
    }

    pub fn draw(&mut self, draw: impl FnOnce(&mut Frame)) -> io::Result<()> {
        self.terminal.draw(|frame| {
            draw(frame);
            // Under NO_COLOR crossterm writes a colour as a reset, which also ends bold and reverse.
            if Colored::ansi_color_disabled_memoized() {
                for cell in &mut frame.buffer_mut().content {
                    cell.set_fg(Color::Reset).set_bg(Color::Reset);
                }
            }
        })?;
        Ok(())
    }

    /// Makes the next drawing a whole one.
    pub fn clear(&mut self) -> io::Result<()> {
        // `Terminal::clear` asks for the cursor's position, and would wait for the answer.
        let area = self.terminal.size()?.into();
        self.terminal.resize(area)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        restore(&self.is_held);
    }
}

fn restore(is_held: &AtomicBool) {
    if is_held.swap(false, SeqCst) {
        let _ = execute!(
            io::stdout(),
            DisableBracketedPaste,
            LeaveAlternateScreen,
            Show
        );
        let _ = terminal::disable_raw_mode();
    }
}
