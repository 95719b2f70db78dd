//! `insert`, `health` and `throttle`.

use std::path::Path;

use anyhow::Result;

use super::connect::{ask, client};
use super::create::ask_with_image;
use super::output::{print_json, print_lines, progress_bar, warn};
use super::status::BadUsage;
use crate::api::{Health, HealthChange, ImageOptions, Request, Throttle, ThrottleOptions};
use crate::image::Image;

pub fn insert(name: String, from: Option<&Path>, options: ImageOptions) -> Result<()> {
    let image = from
        .map(|path| Image::open(path, options, progress_bar("loading"), warn))
        .transpose()?;
    let request = Request::Insert {
        name,
        image: image.is_some(),
    };
    let mut connection = client()?.connect()?;
    let inserted = ask_with_image(&mut connection, &request, image);
    // The daemon has cleaned up after a failure by the time that it hangs up.
    connection.close();
    inserted
}

pub fn health(name: String, change: HealthChange, json: bool) -> Result<()> {
    let health: Health = ask(&Request::Health { name, change })?;
    if json {
        return print_json(&health);
    }
    if change != HealthChange::default() {
        return Ok(());
    }
    let temperature = health
        .temperature
        .map_or("none".into(), |degrees| format!("{degrees} C"));
    let word = |on| if on { "yes" } else { "no" };
    print_lines([
        format!("temperature: {temperature}"),
        format!("predicts failure: {}", word(health.predict_failure)),
        format!("fails self-tests: {}", word(health.fail_self_test)),
        format!("power-on hours: {}", health.power_on_hours.unwrap_or(0)),
        format!("wear: {}%", health.wear.unwrap_or(0)),
    ])
}

pub fn throttle(name: String, change: Throttle, json: bool) -> Result<()> {
    change.validate().map_err(BadUsage)?;
    let only_asks = change == Throttle::default();
    let throttle: ThrottleOptions = ask(&Request::Throttle { name, change })?;
    if json {
        return print_json(&throttle);
    }
    print_lines(only_asks.then(|| throttle.words().unwrap_or_else(|| "--off".to_owned())))
}
