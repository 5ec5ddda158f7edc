//! A gate for shell commands: the command connects to the test, and blocks until it is released or dies.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    time::Duration,
};

use rustix::net::sockopt::{Timeout, set_socket_timeout};

/// Only bounds a failure.
const PATIENCE: Duration = Duration::from_secs(120);

/// Listens on loopback.
#[derive(Debug)]
pub struct Tripwire(TcpListener);

impl Default for Tripwire {
    fn default() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        set_socket_timeout(&listener, Timeout::Recv, Some(PATIENCE)).unwrap();
        Self(listener)
    }
}

impl Tripwire {
    /// A command that trips the wire and then runs `then`, which inherits the connection as descriptor 3.
    pub fn then(&self, then: &str) -> String {
        format!(
            "bash -c 'exec 3<>/dev/tcp/127.0.0.1/{}; {then}'",
            self.0.local_addr().unwrap().port()
        )
    }

    /// A command that trips the wire and waits for [`Caught::release`].
    pub fn hold(&self) -> String {
        self.then("read -r -u 3")
    }

    /// Waits for a command to trip the wire.
    pub fn caught(&self) -> Caught {
        Caught(self.0.accept().expect("no command tripped the wire").0)
    }
}

/// A running command.
#[derive(Debug)]
pub struct Caught(TcpStream);

impl Caught {
    /// Lets it go on.
    pub fn release(mut self) {
        self.0.write_all(b"\n").unwrap();
    }

    /// Sends it an empty line, and gives the line that it writes back.
    pub fn exchange(&mut self) -> String {
        self.0.set_read_timeout(Some(PATIENCE)).unwrap();
        self.0.write_all(b"\n").unwrap();
        let mut line = String::new();
        BufReader::new(&self.0).read_line(&mut line).unwrap();
        line
    }

    /// Waits until it and all its descendants are gone.
    pub fn gone(mut self) {
        self.0.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(self.0.read_to_end(&mut Vec::new()).expect("the command is still running"), 0);
    }
}
