//! Exactly which bytes a piece of work read and wrote, for finding races between streams.

use std::ops::Range;

/// A set of addresses, as sorted ranges that do not touch.
#[derive(Default)]
pub struct Ranges(Vec<Range<u64>>);

impl FromIterator<Range<u64>> for Ranges {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
        Self(ranges)
    }
}

impl Ranges {
    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|range| range.end - range.start).sum()
    }

    pub fn starts(&self) -> impl Iterator<Item = u64> {
        self.0.iter().map(|range| range.start)
    }

    /// The lowest address in both sets.
    pub fn first_shared(&self, other: &Self) -> Option<u64> {
        let (few, many) = if self.0.len() < other.0.len() { (self, other) } else { (other, self) };
        few.0.iter().find_map(|range| {
            let next = many.0.get(many.0.partition_point(|other| other.end <= range.start))?;
            (next.start < range.end).then(|| next.start.max(range.start))
        })
    }

    fn absorb(&mut self, other: Self) {
        *self = self.0.drain(..).chain(other.0).collect();
    }
}

#[derive(Default)]
pub struct Footprint {
    pub read: Ranges,
    pub written: Ranges,
}

impl Footprint {
    pub fn absorb(&mut self, other: Self) {
        self.read.absorb(other.read);
        self.written.absorb(other.written);
    }
}

const PAGE_WORDS: usize = 256;
const PAGE_BYTES: usize = 64 * PAGE_WORDS;

/// One bit for each byte of an allocation, in pages that exist once they are touched.
#[derive(Default)]
pub struct Bitmap(Vec<Option<Box<[u64; PAGE_WORDS]>>>);

impl Bitmap {
    /// Marks bytes that lie within one aligned run of 64.
    #[inline(always)]
    pub fn mark(&mut self, offset: usize, size: usize) {
        let page = match self.0.get_mut(offset / PAGE_BYTES) {
            Some(Some(page)) => page,
            _ => self.add_page(offset / PAGE_BYTES),
        };
        page[offset / 64 % PAGE_WORDS] |= !0 >> (64 - size) << (offset % 64);
    }

    #[cold]
    fn add_page(&mut self, index: usize) -> &mut Box<[u64; PAGE_WORDS]> {
        self.0.resize(self.0.len().max(index + 1), None);
        self.0[index].insert(Box::new([0; PAGE_WORDS]))
    }

    /// Appends the marked bytes of an allocation at `base`.
    pub fn append_to(&self, ranges: &mut Vec<Range<u64>>, base: u64) {
        for (index, page) in self.0.iter().enumerate() {
            for (word, mut bits) in page.iter().flat_map(|page| page.iter().copied().enumerate()) {
                while bits != 0 {
                    let skipped = bits.trailing_zeros();
                    let start = base + (index * PAGE_BYTES + word * 64) as u64 + u64::from(skipped);
                    let end = start + u64::from((bits >> skipped).trailing_ones());
                    match ranges.last_mut() {
                        Some(last) if last.end == start => last.end = end,
                        _ => ranges.push(start..end),
                    }
                    bits &= bits.wrapping_add(1 << skipped);
                }
            }
        }
    }
}
