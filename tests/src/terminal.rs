//! A command on a real pseudo-terminal of 80 columns, and what a person would see there.

use std::{
    io::{Read, Write},
    process::{Child, Command},
    sync::{Arc, mpsc},
    time::Duration,
};

use pty_process::{
    Size,
    blocking::{Pty, open},
};
use rustix::process::{Pid, Signal, kill_process};

const COLUMNS: u16 = 80;
/// So many that nothing scrolls away.
const ROWS: u16 = 400;
/// Bounds a failure.
const PATIENCE: Duration = Duration::from_secs(60);

/// Dropping it kills the command.
pub struct Terminal {
    child: Child,
    keyboard: Arc<Pty>,
    output: mpsc::Receiver<Vec<u8>>,
    emulator: vt100::Parser,
    /// All that the command has written.
    pub written: Vec<u8>,
    /// The lines of the screen that a [`see`](Self::see) has passed.
    lines_seen: usize,
}

impl Terminal {
    /// Starts a command that has a cleared environment, as a [`Scene`](crate::scene::Scene)'s have.
    pub fn start(command: &mut Command) -> Self {
        let (pty, pts) = open().unwrap();
        pty.resize(Size::new(ROWS, COLUMNS)).unwrap();
        let child = pty_process::blocking::Command::new(command.get_program())
            .args(command.get_args())
            .env_clear()
            .env("TERM", "xterm-256color")
            .envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))))
            .current_dir(command.get_current_dir().unwrap())
            .spawn(pts)
            .unwrap();
        let (keyboard, (sender, output)) = (Arc::new(pty), mpsc::sync_channel(1024));
        let screen = Arc::clone(&keyboard);
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = (&*screen).read(&mut buffer)
                && sender.send(buffer[..length].to_vec()).is_ok()
            {}
        });
        let emulator = vt100::Parser::new(ROWS.try_into().unwrap(), COLUMNS.try_into().unwrap(), 0);
        Self { child, keyboard, output, emulator, written: Vec::new(), lines_seen: 0 }
    }

    /// Presses these keys.
    pub fn press(&mut self, keys: &str) -> &mut Self {
        (&*self.keyboard).write_all(keys.as_bytes()).unwrap();
        self
    }

    /// Types a line.
    pub fn enter(&mut self, line: &str) -> &mut Self {
        self.press(line).press("\r")
    }

    /// Waits until a line below those seen so far has this text.
    #[track_caller]
    pub fn see(&mut self, text: &str) -> &mut Self {
        loop {
            let screen = self.screen();
            if let Some(place) =
                screen.lines().skip(self.lines_seen).position(|line| line.contains(text))
            {
                self.lines_seen += place + 1;
                return self;
            }
            assert!(self.read_on(), "no {text:?} after line {} of:\n{screen}", self.lines_seen);
        }
    }

    /// Waits until the screen ends with this text, as it does with what is being typed.
    #[track_caller]
    pub fn wait_for_text(&mut self, text: &str) -> &mut Self {
        while !self.screen().trim_end().ends_with(text.trim_end()) {
            assert!(self.read_on(), "no {text:?} at the end of:\n{}", self.screen());
        }
        self
    }

    /// Waits until a line editor has the terminal, which would echo what is typed before that.
    pub fn wait_for_editor(&mut self) -> &mut Self {
        while !self.emulator.screen().bracketed_paste() {
            assert!(self.read_on(), "no editor came:\n{}", self.screen());
        }
        self
    }

    /// False once the terminal is closed.
    #[track_caller]
    fn read_on(&mut self) -> bool {
        let bytes = match self.output.recv_timeout(PATIENCE) {
            Ok(bytes) => bytes,
            Err(mpsc::RecvTimeoutError::Disconnected) => return false,
            Err(_) => panic!("nothing more comes after:\n{}", self.screen()),
        };
        self.emulator.process(&bytes);
        self.written.extend(bytes);
        true
    }

    /// The text on the screen, row by row.
    pub fn screen(&self) -> String {
        let rows =
            self.emulator.screen().rows(0, COLUMNS).map(|row| row.trim_end().to_owned() + "\n");
        String::from_iter(rows).trim_end().to_owned() + "\n"
    }

    /// Sends a signal to the command alone.
    pub fn signal(&mut self, signal: Signal) -> &mut Self {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        self
    }

    /// Whether the terminal echoes and takes whole lines, as a shell expects to find it.
    pub fn is_as_found(&self) -> bool {
        use rustix::termios::{LocalModes, tcgetattr};
        let modes = tcgetattr(&*self.keyboard).unwrap().local_modes;
        modes.contains(LocalModes::ECHO | LocalModes::ICANON)
            && !self.emulator.screen().bracketed_paste()
    }

    /// Waits for the command to exit with this code, and gives the screen.
    #[track_caller]
    pub fn exited(&mut self, code: i32) -> String {
        while self.read_on() {}
        assert_eq!(self.child.wait().unwrap().code(), Some(code), "{}", self.screen());
        self.screen()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl std::fmt::Debug for Terminal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.screen())
    }
}
