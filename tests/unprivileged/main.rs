//! The daemon without root and without any driver, through its NBD server and qemu-io.

mod user;

#[test]
fn the_readmes_example_meets_its_bad_sector() {
    let readme = include_str!("../../README.md");
    let example = readme
        .split("## Without root")
        .nth(1)
        .and_then(|text| text.split("```").nth(1))
        .unwrap();
    let said = user::run(&format!("set +e\n{}", example.trim_start_matches("sh")));
    assert!(
        said.contains("wrote 1048576/1048576") && said.contains("read failed: Input/output error"),
        "{said}"
    );
}

/// Makes a test of each function `test_NAME` in `FILE.sh`.
macro_rules! scripts {
    ($file:ident: $($name:ident),+ $(,)?) => {
        mod $file {
            const TEXT: &str = include_str!(concat!(stringify!($file), ".sh"));

            $(#[test]
            fn $name() {
                crate::user::run(&format!("{TEXT}test_{}", stringify!($name)));
            })+

            #[test]
            fn none_is_left_out() {
                assert_eq!(TEXT.matches("\ntest_").count(), [$(stringify!($name)),+].len());
            }
        }
    };
}

scripts!(images:
    images_load_from_files_pipes_and_archives,
    an_image_is_called_what_it_is,
    member_chooses_among_the_images_of_an_archive,
    write_pointers_go_beside_the_image,
    a_bad_image_leaves_no_disk,
    what_qemu_img_writes_loads_from_a_file_a_pipe_and_an_archive,
    xz_loads_from_a_slow_pipe,
    save_writes_what_the_name_says_and_that_loads,
    save_leaves_written_zeros_as_holes,
    an_image_reads_another_file_only_when_asked,
    a_damaged_or_interrupted_conversion_leaves_no_disk_and_no_file,
    a_large_sparse_qcow2_takes_the_memory_of_its_data,
);
scripts!(input:
    bad_input_gets_one_line,
    what_can_have_no_effect_says_so,
    words_are_taken_as_people_type_them,
    with_json_an_error_has_a_kind,
    the_manual_pages_have_the_usual_sections,
);
scripts!(instance:
    an_instance_is_its_users_alone_and_leaves_with_its_last_disk,
    what_needs_root_or_another_folder_is_refused_with_its_remedy,
);
scripts!(lifecycle:
    a_reused_socket_is_the_new_disks_alone,
    a_daemon_whose_folder_is_removed_frees_its_store_and_spares_its_successor,
    a_removed_socket_or_lock_loses_no_disk,
    a_refused_rollback_fails_no_held_write,
    deleting_a_disk_ends_its_load,
    healing_costs_each_write_the_same_and_outlives_a_kill,
    a_clone_turns_off_what_it_would_inherit,
    a_lack_of_memory_is_named_by_its_cause,
);
scripts!(limits:
    the_disk_after_the_thousandth_is_refused,
    a_thousand_snapshots_come_and_go_without_a_leak,
);
scripts!(log:
    a_clone_is_any_point_of_the_log_even_after_a_kill,
    a_full_log_refuses_writes_and_stays_whole,
    crash_finds_a_missing_flush_and_passes_with_it,
    crash_knows_that_writes_in_flight_have_no_order,
    crash_finds_one_write_among_many_that_change_nothing,
    a_recording_gives_the_same_states_whole_or_in_shards,
    an_accepted_write_can_be_flushed_at_the_limit,
    crash_tells_a_failure_from_no_test,
);
scripts!(nbd:
    nbd_clients_agree_with_the_disk,
    snapshots_faults_and_power_cuts_work_and_outlive_a_kill,
);
scripts!(run:
    run_makes_its_disks_again_with_the_next_daemon,
);
