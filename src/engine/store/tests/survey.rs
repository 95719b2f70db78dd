use std::collections::{BTreeMap, HashSet};

use super::{own_bytes, saved_volume, scratch};
use crate::engine::store::tree::{ROOT_LEVEL, child};
use crate::engine::store::volume::Root;
use crate::engine::store::{HOLE, MAX_SIZE, PAGE_SIZE, Page, Survey, Volume};

fn pages_beneath(volume: &Volume, page: Page, level: u32, found: &mut HashSet<Page>) {
    if page != HOLE && found.insert(page) && level > 0 {
        for index in 0..1024 {
            pages_beneath(
                volume,
                child(&volume.pool.map, page, index),
                level - 1,
                found,
            );
        }
    }
}

/// Holds every survey against sets of pages, which know nothing of reference counts.
pub fn check_surveys(volumes: &BTreeMap<String, Volume>) {
    let mut trees = Vec::new();
    for volume in volumes.values() {
        let mut add = |tag, flushed, root| {
            let mut pages = HashSet::new();
            pages_beneath(volume, root, ROOT_LEVEL, &mut pages);
            trees.push((volume, tag, flushed, pages));
        };
        add(None, false, volume.tree(Root::Live).root);
        add(None, true, volume.tree(Root::Flushed).root);
        for snapshot in volume.snapshots() {
            add(Some(&*snapshot.tag), false, snapshot.root);
        }
    }
    for (volume, tag, _, pages) in trees.iter().filter(|(_, _, flushed, _)| !flushed) {
        let mut own = pages.clone();
        for (other, other_tag, _, theirs) in &trees {
            let same_pool = std::sync::Arc::ptr_eq(&volume.pool, &other.pool);
            if same_pool && (other.anchor, other_tag) != (volume.anchor, tag) {
                own.retain(|page| !theirs.contains(page));
            }
        }
        assert_eq!(own_bytes(volume, *tag), own.len() as u64 * PAGE_SIZE);
    }
}

fn scatter(volume: &mut Volume) {
    for shift in [22, 32, 42] {
        (0..40).for_each(|index| volume.write(index << shift, &[1]).unwrap());
    }
}

#[test]
fn a_survey_goes_in_short_steps_and_makes_no_write_copy() {
    let folder = scratch();
    let (_store, mut volume) = saved_volume(folder.path(), 1 << 30);
    scatter(&mut volume);
    let (mut survey, mut calls) = (Survey::default(), 1);
    let own = loop {
        match volume.survey(None, &mut survey) {
            Some(own) => break own,
            None => calls += 1,
        }
        assert!(volume.overwrite(39 << 42, &[2]));
    };
    assert_eq!(own, volume.used_bytes());
    let nodes = own / PAGE_SIZE - 118;
    assert!(calls >= nodes / 9, "{calls} calls for {nodes} nodes");
}

#[test]
fn a_survey_outlives_what_it_was_counting() {
    let folder = scratch();
    let (_store, mut volume) = saved_volume(folder.path(), 1 << 30);
    scatter(&mut volume);
    volume.add_snapshot("s", MAX_SIZE, &()).unwrap();
    scatter(&mut volume);
    let (mut live, mut snapshot) = (Survey::default(), Survey::default());
    assert_eq!(volume.survey(None, &mut live), None);
    assert_eq!(volume.survey(Some("s"), &mut snapshot), None);
    volume.remove_snapshot("s", &()).unwrap();
    volume.discard(PAGE_SIZE, MAX_SIZE - PAGE_SIZE).unwrap();
    assert_eq!(volume.survey(None, &mut live), Some(5 * PAGE_SIZE));
    assert_eq!(volume.survey(Some("s"), &mut snapshot), Some(0));
}
