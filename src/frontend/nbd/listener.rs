//! A socket on which qemu, nbdcopy and their like reach a disk.

use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;
use std::{fmt, fs, io};

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use nix::sys::stat::{Mode, fchmod};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use super::connection::{self, Socket};
use super::handshake::negotiate;
use crate::disk::Disk;
use crate::frontend::{Alarm, Path, spawn_queue};

/// Each may need 100 MiB of buffers for the largest requests.
const MAX_CLIENTS: usize = 32;
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(10);
const MAX_SOCKET_PATH_LEN: usize = 107;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'.')
    .remove(b'-')
    .remove(b'_');

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Address {
    Unix(PathBuf),
    Tcp(SocketAddr),
}

impl Address {
    pub fn parse(text: &str) -> Result<Address> {
        if let Some(path) = text
            .strip_prefix("unix:")
            .or((text.contains('/') || text.ends_with(".sock")).then_some(text))
        {
            let path = std::path::absolute(path).context("give the socket's path")?;
            ensure!(
                path.as_os_str().len() <= MAX_SOCKET_PATH_LEN,
                "a socket's whole path has at most {MAX_SOCKET_PATH_LEN} bytes"
            );
            return Ok(Address::Unix(path));
        }
        let on_loopback = || {
            text.trim_start_matches("localhost")
                .trim_start_matches(':')
                .parse()
                .map(|port: u16| (Ipv4Addr::LOCALHOST, port).into())
        };
        text.parse()
            .or_else(|_| on_loopback())
            .map(Address::Tcp)
            .map_err(|_| {
                anyhow!("write a socket's path, a PORT or ADDRESS:PORT, as ./disk.sock or 10809")
            })
    }

    pub fn is_local(&self) -> bool {
        !matches!(self, Address::Tcp(address) if !address.ip().is_loopback())
    }
}

/// As a URL.
impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Address::Unix(path) => write!(
                out,
                "nbd+unix:///?socket={}",
                utf8_percent_encode(&path.to_string_lossy(), ESCAPED)
            ),
            Address::Tcp(address) => write!(out, "nbd://{address}"),
        }
    }
}

fn is_socket(path: &std::path::Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|metadata| metadata.file_type().is_socket())
}

/// The socket is root's alone from its first moment. One that a dead server has left is replaced.
fn bind_unix(path: &std::path::Path) -> io::Result<OwnedFd> {
    if is_socket(path)
        && Socket::connect(path)
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    {
        fs::remove_file(path)?;
    }
    let listener = socket::socket(
        AddressFamily::Unix,
        SockType::Stream,
        SockFlag::SOCK_CLOEXEC,
        None,
    )?;
    fchmod(&listener, Mode::S_IRUSR | Mode::S_IWUSR)?;
    socket::bind(listener.as_raw_fd(), &UnixAddr::new(path)?)?;
    socket::listen(&listener, Backlog::MAXCONN)?;
    Ok(listener)
}

enum Listening {
    Unix(UnixListener),
    Tcp(TcpListener),
}

impl Listening {
    fn accept(&self) -> io::Result<Socket> {
        match self {
            Listening::Unix(listener) => Ok(listener.accept()?.0),
            Listening::Tcp(listener) => {
                let (stream, _) = listener.accept()?;
                stream.set_nodelay(true)?;
                // A client whose machine has died must give up its place in the end.
                socket::setsockopt(&stream, socket::sockopt::KeepAlive, &true)?;
                Ok(OwnedFd::from(stream).into())
            }
        }
    }

    /// Ends `accept` with EINVAL.
    fn shut_down(&self) {
        let descriptor = match self {
            Listening::Unix(listener) => listener.as_raw_fd(),
            Listening::Tcp(listener) => listener.as_raw_fd(),
        };
        let _ = socket::shutdown(descriptor, socket::Shutdown::Both);
    }
}

type Clients = Mutex<Vec<(Arc<Socket>, JoinHandle<()>)>>;

pub struct Listener {
    /// With the port that was chosen in place of 0.
    pub address: Address,
    disk: Arc<Disk>,
    listening: Arc<Listening>,
    clients: Arc<Clients>,
    thread: Option<JoinHandle<()>>,
}

impl Listener {
    /// Keeps the next daemon from listening there.
    pub fn forget(disk: &Disk, address: &Address) -> Result<()> {
        disk.edit(|record| {
            record.nbd_listeners.retain(|recorded| recorded != address);
            Ok(())
        })
    }

    pub fn start(disk: &Arc<Disk>, address: &Address) -> Result<Listener> {
        let bound = match address {
            Address::Unix(path) => {
                bind_unix(path).map(|listener| (Listening::Unix(listener.into()), address.clone()))
            }
            Address::Tcp(address) => TcpListener::bind(address).and_then(|listener| {
                listener
                    .local_addr()
                    .map(|address| (Listening::Tcp(listener), Address::Tcp(address)))
            }),
        };
        let (listening, address) = bound.map_err(|error| {
            anyhow!(
                "cannot listen on {address}: {}; choose another --listen",
                error.kind()
            )
        })?;
        let (listening, clients) = (Arc::new(listening), Arc::<Clients>::default());
        let shared = (listening.clone(), disk.clone(), clients.clone());
        let thread = spawn_queue("nbd/listen", move || {
            let (listening, disk, clients) = shared;
            loop {
                match listening
                    .accept()
                    .and_then(|socket| admit(socket, &disk, &clients))
                {
                    Err(error) if error.raw_os_error() == Some(libc::EINVAL) => return,
                    Err(_) => std::thread::sleep(Duration::from_millis(10)),
                    Ok(()) => {}
                }
            }
        })?;
        Ok(Listener {
            address,
            disk: disk.clone(),
            listening,
            clients,
            thread: Some(thread),
        })
    }
}

fn admit(socket: Socket, disk: &Arc<Disk>, clients: &Clients) -> io::Result<()> {
    let mut clients = clients.lock().expect("no panic");
    clients.retain(|(_, thread)| !thread.is_finished());
    if clients.len() < MAX_CLIENTS {
        let (socket, disk) = (Arc::new(socket), disk.clone());
        let own = socket.clone();
        let thread = spawn_queue("nbd/client", move || {
            if let Err(error) = attend(&own, &disk) {
                log::debug!("an NBD client has gone: {error}");
            }
            let _ = own.shutdown(Shutdown::Both);
        })?;
        clients.push((socket, thread));
    }
    Ok(())
}

fn attend(mut socket: &Socket, disk: &Arc<Disk>) -> io::Result<()> {
    let patience = |socket: &Socket, time| {
        socket
            .set_read_timeout(time)
            .and_then(|()| socket.set_write_timeout(time))
    };
    patience(socket, Some(HANDSHAKE_PATIENCE))?;
    let record = disk.state().record.clone();
    let Some(terms) = negotiate(&mut socket, &record)? else {
        return Ok(());
    };
    patience(socket, None)?;
    connection::serve(socket, disk, terms, &*Alarm::for_changes_of(disk)?).map(drop)
}

impl Path for Listener {
    fn way(&self) -> &'static str {
        "nbd"
    }

    fn address(&self) -> String {
        self.address.to_string()
    }

    fn user(&self) -> Option<String> {
        let connected = self
            .clients
            .lock()
            .expect("no panic")
            .iter()
            .any(|(_, thread)| !thread.is_finished());
        connected.then(|| format!("a client is connected to {}", self.address))
    }

    fn remove(&mut self) -> Result<()> {
        self.listening.shut_down();
        self.thread.take().map(JoinHandle::join);
        for (socket, thread) in self.clients.lock().expect("no panic").drain(..) {
            let _ = socket.shutdown(Shutdown::Both);
            let _ = thread.join();
        }
        if let Address::Unix(path) = &self.address
            && is_socket(path)
        {
            let _ = fs::remove_file(path);
        }
        Listener::forget(&self.disk, &self.address)
    }
}
