//! A network link on loopback: it delays TCP, and can pause or cut it.
//!
//! It runs on threads of its own, whose sleeps are far finer than Tokio's millisecond timer.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Condvar, Mutex, MutexGuard, Weak, mpsc},
    thread,
    time::{Duration, Instant},
};

/// Forwards connections to a loopback port, half a round trip late in each direction. Opening a
/// connection takes one more round trip, as TCP's handshake does.
#[derive(Debug)]
pub struct Relay {
    /// Where it listens.
    pub port: u16,
    link: Arc<Link>,
}

#[derive(Debug, Default)]
struct Link {
    round_trip: Duration,
    state: Mutex<State>,
    resumed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    target: u16,
    /// Indexed by [`Direction`].
    is_paused: [bool; 2],
    is_closed: bool,
    /// A text in replies, and what replaces it.
    rewrite: Option<[&'static str; 2]>,
    connections: Vec<Weak<Connection>>,
}

/// The client's socket and the server's, indexed by the [`Direction`] that reads from each.
type Connection = [TcpStream; 2];

#[derive(Clone, Copy)]
enum Direction {
    Requests,
    Replies,
}

impl Relay {
    /// A link to the server on the loopback port `target`.
    pub fn to(target: u16, round_trip: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Mutex::new(State { target, ..State::default() });
        let link = Arc::new(Link { round_trip, state, ..Link::default() });
        let relay = Self { port: listener.local_addr().unwrap().port(), link: link.clone() };
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !link.state().is_closed) {
                // If the server is down, the client sees its connection close.
                let _ = link.open(client);
            }
        });
        relay
    }

    /// Its URL under `scheme`, such as `redis` or `http`.
    pub fn url(&self, scheme: &str) -> String {
        format!("{scheme}://127.0.0.1:{}", self.port)
    }

    /// Sends new connections to another port and leaves the open ones, as a change of DNS does.
    pub fn redirect(&self, target: u16) {
        self.link.state().target = target;
    }

    /// Holds all traffic until [`Relay::resume`].
    pub fn pause(&self) {
        self.link.state().is_paused = [true; 2];
    }

    /// Holds only the server's replies until [`Relay::resume`].
    pub fn pause_replies(&self) {
        self.link.state().is_paused[Direction::Replies as usize] = true;
    }

    /// Replaces `text` in the server's replies from now on.
    pub fn rewrite_replies(&self, text: &'static str, replacement: &'static str) {
        self.link.state().rewrite = Some([text, replacement]);
    }

    /// Delivers what was held.
    pub fn resume(&self) {
        self.link.state().is_paused = [false; 2];
        self.link.resumed.notify_all();
    }

    /// Closes every open connection, losing what is on its way. New ones are still accepted.
    pub fn cut(&self) {
        let connections = std::mem::take(&mut self.link.state().connections);
        for connection in connections.iter().filter_map(Weak::upgrade) {
            connection.iter().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.link.state().is_closed = true;
        self.cut();
        self.resume();
        // Wakes the accepting thread, which then ends.
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

impl Link {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn open(self: &Arc<Self>, client: TcpStream) -> io::Result<()> {
        let mut state = self.state();
        let connection = Arc::new([client, TcpStream::connect(("127.0.0.1", state.target))?]);
        connection.iter().try_for_each(|socket| socket.set_nodelay(true))?;
        state.connections.retain(|known| known.strong_count() > 0);
        state.connections.push(Arc::downgrade(&connection));
        for direction in [Direction::Requests, Direction::Replies] {
            self.forward(connection.clone(), direction, Instant::now() + self.round_trip);
        }
        Ok(())
    }

    /// One thread stamps what arrives with the time it is due, and another delivers it then.
    fn forward(self: &Arc<Self>, connection: Arc<Connection>, direction: Direction, open: Instant) {
        let (stamped, on_the_way) = mpsc::channel();
        let (link, source) = (self.clone(), connection.clone());
        thread::spawn(move || {
            let mut buffer = vec![0; 65_536];
            while let Ok(read @ 1..) = (&source[direction as usize]).read(&mut buffer) {
                let due = Instant::now().max(open) + link.round_trip / 2;
                if stamped.send((due, buffer[..read].to_vec())).is_err() {
                    break;
                }
            }
        });
        let link = self.clone();
        thread::spawn(move || {
            let mut sink = &connection[1 - direction as usize];
            let mut chunks = on_the_way.recv().ok();
            while let Some((due, mut bytes)) = chunks.take() {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                drop(link.resumed.wait_while(link.state(), |s| s.is_paused[direction as usize]));
                // All that is due goes in one write, so that the relay keeps up with any rate.
                let now = Instant::now();
                for (due, more) in on_the_way.try_iter() {
                    if due > now {
                        chunks = Some((due, more));
                        break;
                    }
                    bytes.extend(more);
                }
                if let (Direction::Replies, Some([text, new])) = (direction, link.state().rewrite) {
                    bytes = String::from_utf8_lossy(&bytes).replace(text, new).into();
                }
                if sink.write_all(&bytes).is_ok() {
                    chunks = chunks.or_else(|| on_the_way.recv().ok());
                }
            }
            let _ = sink.shutdown(Shutdown::Both);
        });
    }
}
