//! The manual's links lead somewhere, and each of its commands has a test that runs it.

use std::path::Path;

/// A file under `tests`, and the words in it that run a block.
type Test = (&'static str, &'static str);

/// The page, the heading, and a test for each block under it.
#[rustfmt::skip]
const RUN_BY: &[(&str, &str, &[Test])] = &[
    ("README.md", "tcmu-mem", &[("guest/manual/readme.sh", "test_the_first_screen"), ("guest/manual/readme.sh", "README.md tcmu-mem 2"), ("host/clients.sh", "README.md tcmu-mem 3"), ("host/vm.sh", "test_the_demo_shows_its_disk")]),
    ("README.md", "Install", &[("guest/manual/package.sh", "README.md Install"), ("guest/manual/git_install.sh", "README.md Install 2")]),
    ("README.md", "A tour", &[("guest/manual/readme.sh", "'A tour'")]),
    ("README.md", "Without root", &[("unprivileged/main.rs", "## Without root")]),
    ("README.md", "A trace", &[("guest/manual/readme.sh", "'A trace'")]),
    ("docs/recipes.md", "A Rust test", &[("guest/manual/rust_example.sh", "dev-dependencies"), ("guest/manual/rust_example.sh", "bad-sector.rs")]),
    ("docs/recipes.md", "A shell fixture", &[("guest/manual/recipes.sh", "'A shell fixture'")]),
    ("docs/recipes.md", "A CI job", &[("guest/manual/recipes.sh", "'A CI job'")]),
    ("docs/recipes.md", "A CI job in a container", &[("guest/manual/recipes.sh", "'A CI job in a container'")]),
    ("docs/recipes.md", "GitHub Actions", &[("guest/manual/recipes.sh", "test_github_actions_steps"), ("host/vm.sh", "test_the_github_recipes_last_step")]),
    ("docs/recipes.md", "Multipath failover", &[("guest/manual/recipes.sh", "'Multipath failover'")]),
    ("docs/recipes.md", "A QEMU guest", &[("guest/manual/recipes.sh", "'A QEMU guest'")]),
    ("docs/recipes.md", "One volume from the memory of several machines", &[("guest/manual/recipes.sh", "\"$heading\" 1"), ("guest/manual/recipes.sh", "\"$heading\" 2")]),
    ("docs/guide.md", "Find a crash bug", &[("host/guide.sh", "'Find a crash bug')"), ("host/guide.sh", "'Find a crash bug' 2")]),
    ("docs/guide.md", "Cut the power under a Python program", &[("host/clients.sh", ">test_save.py"), ("host/clients.sh", "guide.md \"$heading\" 2")]),
    ("docs/guide.md", "Give a RAID 1 a slow member", &[("host/guide.sh", "'Give a RAID 1 a slow member'")]),
    ("docs/crash-systems.md", "PostgreSQL", &[("guest/crash/crash_programs.sh", "PostgreSQL")]),
    ("docs/crash-systems.md", "Redis", &[("guest/crash/crash_programs.sh", "Redis")]),
    ("docs/crash-systems.md", "etcd", &[("guest/crash/crash_programs.sh", "etcd")]),
    ("docs/crash-systems.md", "Failed writes", &[("guest/manual/pages.sh", "'Failed writes'")]),
    ("docs/crash-systems.md", "Your own stack", &[("guest/manual/pages.sh", "'Your own stack'")]),
    ("docs/crash-systems.md", "Recordings", &[("guest/manual/pages.sh", "Recordings")]),
    ("docs/crash-testing.md", "Crash testing", &[("guest/crash/crash.sh", "'Crash testing')"), ("guest/crash/crash.sh", "'Crash testing' 2")]),
    ("docs/crash-testing.md", "Testing durability", &[("guest/manual/pages.sh", "'Testing durability'")]),
    ("docs/crash-testing.md", "With no check", &[("guest/manual/pages.sh", "'With no check'")]),
    ("docs/crash-testing.md", "The log by itself", &[("guest/manual/pages.sh", "'The log by itself'")]),
    ("docs/folders.md", "A folder that can lose power", &[("guest/faults/folder.sh", "'A folder that can lose power'")]),
    ("docs/folders.md", "Python", &[("host/clients.sh", "folders.md Python)"), ("host/clients.sh", "folders.md Python 2")]),
    ("docs/folders.md", "SQLite under power cuts", &[("host/clients.sh", "'SQLite under power cuts'")]),
    ("docs/folders.md", "Go", &[("host/clients.sh", "folders.md Go")]),
    ("docs/folders.md", "bbolt under power cuts", &[("host/clients.sh", "'bbolt under power cuts'")]),
    ("docs/speed.md", "A slow disk", &[("guest/faults/throttle.sh", "'A slow disk'")]),
    ("docs/speed.md", "A stall", &[("guest/faults/throttle.sh", "'A stall'")]),
];

fn read(file: &str) -> String {
    std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(file)).unwrap()
}

/// Each block's heading and text, without its fences.
fn blocks(page: &str) -> Vec<(String, String)> {
    let (text, mut heading, mut found) = (read(page), String::new(), Vec::new());
    let parts: Vec<_> = text.split("```").collect();
    for pair in parts.chunks_exact(2) {
        if let Some(line) = pair[0].lines().rfind(|line| line.starts_with('#')) {
            heading = line.trim_start_matches(['#', ' ']).to_owned();
        }
        found.push((
            heading.clone(),
            pair[1].split_once('\n').unwrap().1.to_owned(),
        ));
    }
    found
}

fn pages() -> Vec<String> {
    let docs = std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("docs")).unwrap();
    let docs = docs.map(|entry| format!("docs/{}", entry.unwrap().file_name().display()));
    docs.filter(|page| page.ends_with(".md"))
        .chain(["README.md".into()])
        .collect()
}

fn pages_for_users() -> Vec<String> {
    let mut pages = pages();
    pages.retain(|page| page != "docs/architecture.md" && page != "docs/testing.md");
    pages
}

#[test]
fn the_pages_for_users_stay_short() {
    let texts: Vec<_> = pages_for_users().iter().map(|page| read(page)).collect();
    let words = texts
        .iter()
        .flat_map(|text| text.split_whitespace())
        .count();
    assert!(words < 17_000, "{words} words");
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for page in pages() {
        for rest in read(&page)
            .split("](")
            .skip(1)
            .filter(|rest| !rest.starts_with("http"))
        {
            let link = rest.split(')').next().unwrap();
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let file = if file.is_empty() {
                Path::new(&page).into()
            } else {
                Path::new(&page).with_file_name(file)
            };
            let text = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(file));
            let is_anchor = |line: &str| {
                let heading = line
                    .trim_start_matches(['#', ' '])
                    .to_lowercase()
                    .replace(' ', "-");
                line.starts_with('#')
                    && heading.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
                        == anchor
            };
            if !text.is_ok_and(|text| anchor.is_empty() || text.lines().any(is_anchor)) {
                broken.push(format!("{page}: {link}"));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}

#[test]
fn no_block_lacks_a_test() {
    let run_whole = read("tests/guest/manual/pages.sh") + &read("tests/host/guide.sh");
    for page in pages_for_users() {
        if run_whole.contains(&format!("run_page {page}")) {
            continue;
        }
        let mut tested = Vec::new();
        for (_, heading, tests) in RUN_BY.iter().filter(|row| row.0 == page) {
            for (file, words) in *tests {
                assert!(
                    read(&format!("tests/{file}")).contains(words),
                    "{file}: {words}"
                );
                tested.push(*heading);
            }
        }
        let headings: Vec<_> = blocks(&page).into_iter().map(|block| block.0).collect();
        assert_eq!(headings, tested, "{page}");
    }
}

#[test]
fn the_rust_recipe_is_what_the_library_documents_and_the_guest_runs() {
    let recipes = blocks("docs/recipes.md");
    assert!(
        read("src/lib.rs")
            .replace("//! ", "")
            .contains(&recipes[0].1)
    );
    assert_eq!(recipes[1].1, read("docs/examples/bad-sector.rs"));
}

#[test]
fn the_examples_of_the_clients_are_the_files_that_are_linted() {
    let shown = blocks("docs/folders.md");
    for file in ["python/example/test_sqlite.py", "go/example/bbolt_test.go"] {
        let text = read(&format!("clients/{file}"));
        assert!(shown.iter().any(|block| block.1 == text), "{file}");
    }
}
