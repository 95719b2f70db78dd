//! This process as a client of the daemon.

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

use super::output::warn;
use crate::api::{Client, Instance, Request};

pub fn client() -> Result<Client> {
    Ok(Client {
        instance: Instance::from_environment()?,
        program: std::env::current_exe().context("cannot find this program's own file")?,
        on_warning: warn,
    })
}

pub fn ask<T: DeserializeOwned>(request: &Request) -> Result<T> {
    Ok(client()?.ask(request)?)
}
