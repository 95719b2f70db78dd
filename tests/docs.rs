//! Each block of the README and of the recipes has a test that runs it.

use std::path::Path;

/// A file under `tests`, and the words in it that run a block.
type Test = (&'static str, &'static str);

/// The page, the heading, and a test for each block under it.
#[rustfmt::skip]
const RUN_BY: &[(&str, &str, &[Test])] = &[
    ("README.md", "tcmu-mem", &[("guest/manual/readme.sh", "test_the_first_screen"), ("host/clients.sh", "README.md tcmu-mem 2"), ("host/vm.sh", "test_the_demo_shows_its_disk")]),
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

#[test]
fn no_block_lacks_a_test() {
    for page in ["README.md", "docs/recipes.md"] {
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
        let headings: Vec<_> = blocks(page).into_iter().map(|block| block.0).collect();
        assert_eq!(headings, tested);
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
