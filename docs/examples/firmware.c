/* Answers one window of made-up readings. On a device, fill the arrays from the sensors. */
#include <stdio.h>

#include "watch.h"

int main(void)
{
    static float acc[FEDSIFT_INPUT_0_STEPS][FEDSIFT_INPUT_0_CHANNELS];
    static float gyro[FEDSIFT_INPUT_1_STEPS][FEDSIFT_INPUT_1_CHANNELS];
    for (int step = 0; step < FEDSIFT_INPUT_0_STEPS; step++) acc[step][0] = 16;

    const float *inputs[FEDSIFT_INPUTS] = {acc[0], gyro[0]};
    const char *names[] = FEDSIFT_CLASS_NAMES;
    float probabilities[FEDSIFT_CLASSES];
    int unfamiliar = fedsift_predict(inputs, probabilities);

    int best = 0;
    for (int i = 1; i < FEDSIFT_CLASSES; i++)
        if (probabilities[i] > probabilities[best]) best = i;
    printf("%s%s\n", names[best], unfamiliar ? ", but the window is unfamiliar" : "");
    return 0;
}
