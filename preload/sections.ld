/* Unwind tables would be a sixth of the library. Frame pointers stand in for them. */
SECTIONS { /DISCARD/ : { *(.eh_frame) } } INSERT AFTER .text;
