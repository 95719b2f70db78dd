//! One client of the NBD server, on a thread of its own.

use std::io;
use std::net::Shutdown;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use super::connection::{self, Socket};
use super::handshake::negotiate;
use crate::engine::Disk;
use crate::transport::alarm::Alarm;
use crate::transport::thread::spawn_queue;

/// Dropping it hangs up, and waits for the thread.
pub struct Client {
    socket: Arc<Socket>,
    thread: Option<JoinHandle<()>>,
}

impl Client {
    /// `timeout` is for the handshake.
    pub fn serve(
        socket: Socket,
        disk: &Arc<Disk>,
        timeout: Option<Duration>,
    ) -> io::Result<Client> {
        let (socket, disk) = (Arc::new(socket), disk.clone());
        let own = socket.clone();
        let thread = spawn_queue("nbd/client", move || {
            if let Err(error) = attend(&own, &disk, timeout) {
                log::debug!("an NBD client has gone: {error}");
            }
            let _ = own.shutdown(Shutdown::Both);
        })?;
        Ok(Client {
            socket,
            thread: Some(thread),
        })
    }

    pub fn is_connected(&self) -> bool {
        (self.thread.as_ref()).is_some_and(|thread| !thread.is_finished())
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        self.thread.take().map(JoinHandle::join);
    }
}

fn attend(mut socket: &Socket, disk: &Arc<Disk>, timeout: Option<Duration>) -> io::Result<()> {
    let set_timeout = |socket: &Socket, time| {
        socket
            .set_read_timeout(time)
            .and_then(|()| socket.set_write_timeout(time))
    };
    set_timeout(socket, timeout)?;
    let Some(terms) = negotiate(&mut socket, &disk.config())? else {
        return Ok(());
    };
    set_timeout(socket, None)?;
    connection::serve(socket, disk, terms, &*Alarm::for_changes_of(disk)?).map(drop)
}
