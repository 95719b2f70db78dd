//! A socket on which qemu, nbdcopy and their like reach a disk.

use std::net::TcpListener;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Result, anyhow};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use nix::sys::stat::{Mode, fchmod};
use parking_lot::Mutex;

use super::client::Client;
use super::connection::Socket;
use crate::api::NbdAddress;
use crate::engine::Disk;
use crate::transport::path::Path;
use crate::transport::thread::spawn_queue;

/// Each may need 100 MiB of buffers for the largest requests.
const MAX_CLIENTS: usize = 32;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

fn is_socket(path: &std::path::Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|metadata| metadata.file_type().is_socket())
}

/// The socket is its owner's alone from its first moment. One that a dead server has left is replaced.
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

type Clients = Mutex<Vec<Client>>;

pub struct Listener {
    /// With the port that was chosen in place of 0.
    address: NbdAddress,
    disk: Arc<Disk>,
    listening: Arc<Listening>,
    clients: Arc<Clients>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Listener {
    /// Keeps the next daemon from listening there.
    pub fn forget(disk: &Disk, address: &NbdAddress) {
        disk.edit_regardless(|metadata| {
            metadata
                .nbd_listeners
                .retain(|recorded| recorded != address)
        });
    }

    /// Starts one that the next daemon starts too.
    pub fn create(disk: &Arc<Disk>, address: &NbdAddress) -> Result<Listener> {
        let listener = Listener::start(disk, address)?;
        let recorded = disk.edit(|metadata| metadata.nbd_listeners.push(listener.address.clone()));
        recorded.inspect_err(|_| drop(listener.remove()))?;
        Ok(listener)
    }

    pub fn start(disk: &Arc<Disk>, address: &NbdAddress) -> Result<Listener> {
        let bound = match address {
            NbdAddress::Unix(path) => {
                bind_unix(path).map(|listener| (Listening::Unix(listener.into()), address.clone()))
            }
            NbdAddress::Tcp(address) => TcpListener::bind(address).and_then(|listener| {
                listener
                    .local_addr()
                    .map(|address| (Listening::Tcp(listener), NbdAddress::Tcp(address)))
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
            thread: Mutex::new(Some(thread)),
        })
    }
}

fn admit(socket: Socket, disk: &Arc<Disk>, clients: &Clients) -> io::Result<()> {
    let mut clients = clients.lock();
    clients.retain(Client::is_connected);
    if clients.len() < MAX_CLIENTS {
        clients.push(Client::serve(socket, disk, Some(HANDSHAKE_TIMEOUT))?);
    }
    Ok(())
}

impl Path for Listener {
    fn transport(&self) -> &'static str {
        "nbd"
    }

    fn address(&self) -> String {
        self.address.to_string()
    }

    fn user(&self) -> Option<String> {
        let connected = self.clients.lock().iter().any(Client::is_connected);
        connected.then(|| format!("a client is connected to {}", self.address))
    }

    fn remove(&self) -> Result<()> {
        self.listening.shut_down();
        self.thread.lock().take().map(JoinHandle::join);
        self.clients.lock().clear();
        if let NbdAddress::Unix(path) = &self.address
            && is_socket(path)
        {
            let _ = fs::remove_file(path);
        }
        Listener::forget(&self.disk, &self.address);
        Ok(())
    }
}
