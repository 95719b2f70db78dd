//! The numbers behind `--chance`, `corrupt` and `--keep random`.

/// SplitMix64's output at a position: any one draw can be made without the draws before it, so a
/// restart needs only a count. Seeds give the same faults in every release, so this must not change.
pub fn draw(seed: u64, position: u64) -> u64 {
    let mix = |mut bits: u64| {
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        bits ^ (bits >> 31)
    };
    mix(mix(seed).wrapping_add(position.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15)))
}
