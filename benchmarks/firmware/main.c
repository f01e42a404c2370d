/* Answers each sample in samples.h, and prints its class, its SysTick ticks and the stack used. */
#include <stdint.h>

#include "model.h"
#include "samples.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define COPROCESSOR_ACCESS REGISTER(0xE000ED88)
#define TICK_CONTROL REGISTER(0xE000E010)
#define TICK_RELOAD REGISTER(0xE000E014)
#define TICKS_LEFT REGISTER(0xE000E018)
#define WATCHED_WORDS 4096
#define UNTOUCHED 0xA5A5A5A5

extern uint32_t stack_top[];

static void semihost(int operation, const void *argument)
{
    register int first __asm__("r0") = operation;
    register const void *second __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xAB" : "+r"(first) : "r"(second) : "memory");
}

static void print(uint32_t number, char end)
{
    char text[12] = {0}, *digit = text + 10;
    *digit = end;
    do *--digit = '0' + number % 10; while (number /= 10);
    semihost(4, digit);
}

__attribute__((noinline)) static void answer(const float *sample)
{
    static const int sizes[] = FEDSIFT_INPUT_SIZES;
    const float *inputs[FEDSIFT_INPUTS];
    float outputs[FEDSIFT_OUTPUTS];
    for (int i = 0; i < FEDSIFT_INPUTS; sample += sizes[i++]) inputs[i] = sample;

    volatile uint32_t *stack = (uint32_t *)((uintptr_t)stack_top - 4 * WATCHED_WORDS);
    for (int i = 0; i < WATCHED_WORDS - 64; i++) stack[i] = UNTOUCHED;
    uint32_t before = TICKS_LEFT;
    fedsift_predict(inputs, outputs);
    uint32_t ticks = (before - TICKS_LEFT) & 0xFFFFFF;

    int best = 0, unused = 0;
    for (int i = 0; i < FEDSIFT_OUTPUTS; i++) best = outputs[i] > outputs[best] ? i : best;
    while (stack[unused] == UNTOUCHED) unused++;
    print(best, ' ');
    print(ticks, ' ');
    print(4 * (WATCHED_WORDS - unused), '\n');
}

void reset(void)
{
    COPROCESSOR_ACCESS |= 0xF << 20;
    TICK_RELOAD = 0xFFFFFF;
    TICK_CONTROL = 5;
    for (unsigned i = 0; i < sizeof samples / sizeof *samples; i++) answer(samples[i]);
    semihost(0x18, (void *)0x20026);
}

__attribute__((section(".vectors"), used)) static void *const vectors[] = {stack_top, reset};
