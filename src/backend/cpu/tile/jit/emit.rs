//! The machine code of each link. It gives the interpreter's bits, apart from a NaN's sign and payload.

use std::mem::offset_of;

use super::Signature;
use super::encode::*;
use crate::backend::cpu::simd::CACHE_LINE;
use crate::backend::cpu::tile::chain::{Block, Operation, Ready};

/// The registers after the accumulator's: a link's operand, two temporaries, and constants.
const B: Register = Block::Wide.vectors() as u8;
const T: Register = B + 1;
const U: Register = B + 2;
const ZERO: Register = B + 3;
const ONES: Register = B + 4;
const SIGN: Register = B + 5;
const MINUS_ONE: Register = B + 6;
/// AVX2 needs the one, and AVX-512 the other.
const LOW_BYTE: Register = B + 7;
const LARGEST: Register = B + 7;

/// The predicates of `vcmpps`.
#[derive(Clone, Copy)]
enum Predicate {
    Equal = 0x00,
    NotEqual = 0x04,
    True = 0x0f,
    Less = 0x11,
    LessEqual = 0x12,
}

/// The immediates of `vroundps`, with exceptions suppressed.
const TO_NEAREST: u8 = 8;
const DOWN: u8 = 9;
const UP: u8 = 10;

impl Assembler {
    /// Appends a [`Function`](super::Function). `None` if a link has no machine code.
    pub fn function(&mut self, links: &Signature, block: Block, is_partial: bool) -> Option<()> {
        self.enter();
        if is_partial {
            self.load_lane_mask();
        }
        self.binary(VXORPS, ZERO, ZERO, ZERO);
        self.compare(Predicate::True, ONES, ZERO, ZERO);
        self.shift(Shift::Left, SIGN, ONES, 31);
        if self.is_avx512 {
            // `f32::MAX` has all bits but the sign and the exponent's last.
            self.shift(Shift::Right, T, SIGN, 8);
            self.binary(VORPS, T, T, SIGN).binary(VXORPS, LARGEST, T, ONES);
        } else {
            self.shift(Shift::Right, LOW_BYTE, ONES, 24);
        }
        self.unary(VCVTDQ2PS, MINUS_ONE, ONES);
        for (number, &(operation, is_uniform)) in links.iter().enumerate() {
            if !operation.is_unary() {
                let link = number * size_of::<Ready>();
                self.point_at_row(link + offset_of!(Ready, view.start), link + offset_of!(Ready, view.row));
            }
            for vector in 0..block.vectors() {
                if block.is_down() && vector > 0 && !operation.is_unary() {
                    self.next_row();
                }
                let lane = if block.is_down() { 0 } else { vector * if self.is_avx512 { 16 } else { 8 } };
                self.link((operation, is_uniform), vector as u8, lane, is_partial)?;
            }
        }
        self.ret();
        Some(())
    }

    /// Applies a link to the vector `a` of the accumulator, which starts `lane` after the block's first lane.
    fn link(
        &mut self,
        (operation, is_uniform): (Operation, bool),
        a: Register,
        lane: usize,
        is_partial: bool,
    ) -> Option<()> {
        let at = |size: usize| Operand::Memory { size, offset: lane * size };
        let [loaded, stored] =
            if is_partial { [Part::Zeroing(K_LANES), Part::Merging(K_LANES)] } else { [Part::Whole; 2] };
        let mut load = |opcode, out, size| _ = self.encode(opcode, [out, 0], at(size), loaded);
        match operation {
            Operation::LoadU8 => load(VPMOVZXBD, a, 1),
            Operation::LoadI8 => load(VPMOVSXBD, a, 1),
            Operation::LoadF16 => load(VCVTPH2PS, a, 2),
            Operation::LoadBF16 => {
                load(VPMOVZXWD, a, 2);
                self.shift(Shift::Left, a, a, 16);
            }
            Operation::LoadFlag => {
                load(VPMOVZXBD, a, 1);
                self.unary(VCVTDQ2PS, a, a).compare(Predicate::Less, a, ZERO, a);
            }
            Operation::Store => _ = self.encode(VMOVUPS_STORE, [a, 0], at(4), stored),
            Operation::StoreF16 => self.encode(VCVTPS2PH, [a, 0], at(2), stored).with(0),
            Operation::StoreByte => self.store_bytes(a, at(1), stored),
            Operation::StoreFlag => {
                self.shift(Shift::Right, T, a, 31);
                self.store_bytes(T, at(1), stored);
            }
            Operation::Prefetch if (4 * lane).is_multiple_of(CACHE_LINE) => self.prefetch(at(4)),
            Operation::Prefetch => {}
            _ if operation.is_unary() => self.arithmetic(operation, a)?,
            _ => {
                let b = if operation == Operation::Load { a } else { B };
                if !is_uniform {
                    load(VMOVUPS_LOAD, b, 4);
                } else if lane == 0 || b == a {
                    self.encode(VBROADCASTSS, [b, 0], Operand::Memory { size: 0, offset: 0 }, Part::Whole);
                }
                self.arithmetic(operation, a)?;
            }
        }
        Some(())
    }

    /// Combines `a` with `B`. The processor's max and min give their second operand when either is NaN.
    fn arithmetic(&mut self, operation: Operation, a: Register) -> Option<()> {
        use Operation::*;
        let mut set = |opcode, first, second| _ = self.binary(opcode, a, first, second);
        match operation {
            Load => {}
            Not => set(VXORPS, a, ONES),
            Neg => set(VXORPS, a, SIGN),
            Abs => set(VANDNPS, SIGN, a),
            Square => set(VMULPS, a, a),
            Add => set(VADDPS, a, B),
            Sub => set(VSUBPS, a, B),
            SubFrom => set(VSUBPS, B, a),
            Mul => set(VMULPS, a, B),
            Div => set(VDIVPS, a, B),
            DivInto => set(VDIVPS, B, a),
            AtLeast => set(VMAXPS, B, a),
            AtMost => set(VMINPS, B, a),
            AddWords => set(VPADDD, a, B),
            SubWords => set(VPSUBD, a, B),
            SubWordsFrom => set(VPSUBD, B, a),
            MulWords => set(VPMULLD, a, B),
            And => set(VANDPS, a, B),
            Or => set(VORPS, a, B),
            Xor => set(VXORPS, a, B),
            DivByUniform | DivByConstant if !self.is_avx512 => _ = self.binary(VDIVPS, a, a, B),
            DivByConstant => {
                self.encode(VBROADCASTSS, [U, 0], Operand::Memory { size: 0, offset: 4 }, Part::Whole);
                self.binary(VMULPS, T, a, U).binary(VFMSUB231PS, a, T, B).binary(VMINPS, a, a, LARGEST);
                self.binary(VFNMADD213PS, a, U, T);
            }
            RoundToHalf => {
                self.unary(VCVTPS2PH, a, a).with(0);
                self.unary(VCVTPH2PS, a, a);
            }
            Sqrt => _ = self.unary(VSQRTPS, a, a),
            ToFloat => _ = self.unary(VCVTDQ2PS, a, a),
            Round => self.unary(VROUNDPS, a, a).with(TO_NEAREST),
            Floor => self.unary(VROUNDPS, a, a).with(DOWN),
            Ceil => self.unary(VROUNDPS, a, a).with(UP),
            Max => self.binary(VMAXPS, a, B, a).take_nan(a),
            Min => self.binary(VMINPS, a, B, a).take_nan(a),
            ToUnsigned => _ = self.binary(VMAXPS, a, a, ZERO).binary(VMINPS, a, B, a).unary(VCVTTPS2DQ, a, a),
            ToSigned => {
                self.compare(Predicate::Equal, T, a, a);
                self.binary(VSUBPS, U, MINUS_ONE, B).binary(VMINPS, a, B, a).binary(VMAXPS, a, U, a);
                self.binary(VANDPS, a, a, T).unary(VCVTTPS2DQ, a, a);
            }
            Equal => self.compare(Predicate::Equal, a, a, B),
            NotEqual => self.compare(Predicate::NotEqual, a, a, B),
            Less => self.compare(Predicate::Less, a, a, B),
            LessEqual => self.compare(Predicate::LessEqual, a, a, B),
            Greater => self.compare(Predicate::Less, a, B, a),
            GreaterEqual => self.compare(Predicate::LessEqual, a, B, a),
            _ => return None,
        }
        Some(())
    }

    /// Sets `out` to a mask.
    fn compare(&mut self, predicate: Predicate, out: Register, a: Register, b: Register) {
        self.binary(VCMPPS, if self.is_avx512 { K_FLAGS } else { out }, a, b).with(predicate as u8);
        if self.is_avx512 {
            self.unary(VPMOVM2D, out, K_FLAGS);
        }
    }

    /// Replaces `a` by `B` where that is NaN.
    fn take_nan(&mut self, a: Register) {
        self.binary(VCMPPS, if self.is_avx512 { K_FLAGS } else { T }, B, B).with(Predicate::Equal as u8);
        if self.is_avx512 {
            self.encode(VBLENDMPS, [a, B], Operand::Register(a), Part::Merging(K_FLAGS));
        } else {
            self.binary(VBLENDVPS, a, B, a).with(T << 4);
        }
    }

    /// Stores the low byte of each lane.
    fn store_bytes(&mut self, x: Register, target: Operand, part: Part) {
        if self.is_avx512 {
            self.encode(VPMOVDB, [x, 0], target, part);
        } else {
            // Each half of the vector is packed into its own first word.
            self.binary(VANDPS, T, x, LOW_BYTE).binary(VPACKUSDW, T, T, T).binary(VPACKUSWB, T, T, T);
            self.unary(VEXTRACTF128, T, U).with(1);
            self.binary(VPUNPCKLDQ, T, T, U).encode(VMOVLPS_STORE, [T, 0], target, Part::Low);
        }
    }
}
